"""The compiler options with which every Triton kernel is launched."""

# Triton's default for fusing a product and a sum depends on its release, and changes the last bits.
OPTIONS = {"enable_fp_fusion": True}
