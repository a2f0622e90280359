"""The Docker backend. It needs no path of the host, so a remote engine works as a local one does."""
