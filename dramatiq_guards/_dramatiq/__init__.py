"""Everything that touches Dramatiq's insides. tests/model/test_dramatiq_facts.py pins what it relies on."""
