"""The plan that both batch kernels read: an int32 matrix with one line for each image served."""

ROW = 0  # The store's row.
VIEW = 1  # Byte 0 and 1: the crop's signed offset down and right. Byte 2: 1 to mirror the crop.
PARTNER = 2  # How many lines further on the mixing partner stands. It may be 0 or negative.
WEIGHT = 3  # The float32 bits of lambda, this image's share of the mix.
COLUMNS = 4

# A CutMix plan has two more columns: the box that shows the partner, as `start | stop << 16`.
BOX_Y = 4
BOX_X = 5
CUT_COLUMNS = 6
