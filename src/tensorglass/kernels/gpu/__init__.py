"""Scheduling for GPUs: the autoscheduler, cooperation between threads, and barriers."""
