"""Scheduling for CPUs: the autoscheduler and its cost model."""
