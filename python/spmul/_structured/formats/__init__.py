"""Each way to store a 2:4 weight, in a module of its own."""
