"""Files behind a URL. Nothing here imports a driver before a URL asks for it."""
