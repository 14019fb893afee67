"""The only code outside `ops` that knows which platform it runs on."""
