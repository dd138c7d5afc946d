"""The Ray that a frontend starts for itself when it joins no cluster."""
