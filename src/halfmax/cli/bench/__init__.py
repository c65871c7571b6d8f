"""Times halfmax against whichever other libraries are installed, and measures everyone's error."""
