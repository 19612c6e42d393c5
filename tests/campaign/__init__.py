"""Seeded faults against real processes. `make campaign` runs it, and test_campaign.py a short form."""
