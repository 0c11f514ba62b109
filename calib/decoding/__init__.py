"""How a graph with a key-value cache is fed, for every family that has one."""
