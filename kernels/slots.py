"""What each element of the float64 `settings` tensor means. Part of the file format.

Kernels read settings from this tensor, so that a change reaches compiled functions, CUDA graphs
and copies that share the buffers. A flag is on above 0.5, because `lerp_` on a target network
blends it.
"""

VERSION = 0
# The divisor is max(sqrt(var + EPS) + STD_OFFSET, STD_FLOOR).
EPS = 1
STD_OFFSET = 2
STD_FLOOR = 3
CLIP_ON = 4  # flag
CLIP = 5
ZERO_NAN = 6  # flag
MAX_ABS = 7
FROZEN = 8  # flag
UNTIL = 9  # 0: no limit
MOMENTUM = 10  # the share of its weight that the past loses at each update
PER_BATCH = 11  # flag: a batch weighs 1, whatever its size
# The discount, negated for clear="before". A further slot would change the tensor's shape,
# which torch.distributed.checkpoint and tensordict refuse when they load an older file.
GAMMA = 12
RETURN_BOUND = 13  # 0: none
COUNT = 14

# Keeps 1 / divisor finite in float32 when eps and the variance are both 0.
SMALLEST_DIVISOR = 1e-30
