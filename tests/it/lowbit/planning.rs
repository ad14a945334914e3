//! What is planned at the sizes of real models.
