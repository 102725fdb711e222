"""Take providers' webhooks: check who signed one, and read the report in it."""
