"""What the commands other than train do: sweep, compare, plot, export and doctor."""
