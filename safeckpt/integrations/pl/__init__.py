"""What serves both of Lightning's packages. It imports neither: each takes only its own bases."""
