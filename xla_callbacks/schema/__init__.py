"""Every record, finding and document, as types. Files are checked against them once, when they are read."""
