"""Schedules: the checked steps that lead from the axes of a nest to its loops."""
