"""torchnorm inside other libraries. Import the module for yours; none is loaded by default."""
