"""Every call that differs between operating systems. The rest of tensorglass uses only what all of them have."""
