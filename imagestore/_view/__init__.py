"""Looking at images: the notebook repr, contact sheets and the explorer. Everything here reads only what it shows."""
