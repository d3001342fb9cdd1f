"""The spine: how an op is declared, checked, differentiated, sharded and recorded."""
