"""Messages between simulators and the server, and their encodings."""
