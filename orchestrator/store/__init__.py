"""The folder or S3 prefix that holds everything a sweep produced."""
