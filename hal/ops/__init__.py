"""One folder for each op. `registry` lists them."""
