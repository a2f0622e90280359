"""A store under a prefix of an S3 bucket."""
