"""Why two sides differ. The verdict never depends on anything here."""
