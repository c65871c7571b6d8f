"""The kernels. Every op is row statistics and then a finisher, on one of three tilings."""
