"""The GPU back end, in Triton. It follows the CPU's, whose files have the derivations."""
