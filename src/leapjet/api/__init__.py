"""The public calls, which read the arguments and put the other layers to work."""
