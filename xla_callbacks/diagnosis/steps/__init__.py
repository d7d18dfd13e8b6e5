"""The rules that judge a running job by its steps."""
