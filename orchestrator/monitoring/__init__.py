"""What a sweep shows to those who operate it: metrics, logs and its status."""
