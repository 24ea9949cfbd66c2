"""The warnings that a caller may have reason to tell from others."""


class BlankStatisticsWarning(UserWarning):
    """A policy is evaluated with statistics that have seen no data."""


class MissingStatisticsWarning(UserWarning):
    """An SB3 model is imported without the statistics that it may have been trained with."""


class UnsavedRunWarning(UserWarning):
    """A resumed run trains on, and has no file to save to."""
