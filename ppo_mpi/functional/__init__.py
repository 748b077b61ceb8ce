"""Pure maths. Nothing here communicates, keeps state or touches a file."""
