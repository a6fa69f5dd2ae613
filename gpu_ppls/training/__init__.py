"""Plan a job, and take its models through the plan's operators."""
