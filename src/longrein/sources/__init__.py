"""Where experience comes from: the server, and in-process environments."""
