//! libscif's API over mpxyd's local link.
