"""Rules that compare the ranks of a job. `job.job_findings` runs them all."""
