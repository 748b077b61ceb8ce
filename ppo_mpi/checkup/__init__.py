"""What the doctor command looks at, and what it makes of it."""
