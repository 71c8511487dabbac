//! The DAT 2.0 binary interface. The `dat-layout` example checks it against libdapl's headers.

pub mod constants;
pub mod structs;

/// A C expression, and the value that this library takes it to have.
pub type Fact = (String, usize);

/// The first word of what this points to is the provider's table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub(crate) usize);

impl Handle {
    /// `DAT_HANDLE_NULL`.
    pub const NULL: Self = Self(0);

    /// Itself, unless it is null.
    pub fn given(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }
}
