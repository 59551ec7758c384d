"""Tables, pictures and the page, made from plain results."""
