"""From stored draws to new ones: what to draw again, its graph, and its run on the device."""
