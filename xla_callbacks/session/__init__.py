"""One run while it lasts: recording, the pipeline that processes the records, and the life cycle around it."""
