"""Where messages wait, and who goes next."""
