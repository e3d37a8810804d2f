"""Real models as test folders: downloading, exporting, carrying and comparing them."""
