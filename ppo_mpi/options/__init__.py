"""From flags, files, presets and keywords to one checked Config."""
