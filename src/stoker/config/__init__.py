"""Reading, composing and validating configs. No torch."""
