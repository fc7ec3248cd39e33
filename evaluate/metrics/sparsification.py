"""The axis of the sparsification curves: the fraction of pixels removed in order of decreasing uncertainty."""

import numpy as np

from sigmadepth.fusion.constants import SPARSIFICATION_STEPS

REMOVED_FRACTIONS = np.linspace(0, 1, SPARSIFICATION_STEPS + 1)
