//! Macros that declare an item together with what a C compiler must say of it, so that nothing can
//! be declared and left unchecked. Each module gets a `facts()` of C expressions and their values.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(crate) fn facts() -> Vec<(String, i64)> {
            vec![$((stringify!($name).into(), $name as i64)),*]
        }
    };
}

/// `as "..."` names the C type where it is not `struct NAME`.
macro_rules! structures {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(as $c_type:literal)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: its fields are numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) fn facts() -> Vec<(String, i64)> {
            let mut facts = Vec::new();
            $(
                let c_type = [$($c_type,)? concat!("struct ", stringify!($name))][0];
                facts.push((format!("sizeof({c_type})"), size_of::<$name>() as i64));
                facts.push((format!("_Alignof({c_type})"), align_of::<$name>() as i64));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    facts.push((format!("offsetof({c_type}, {field})"), offset as i64));
                    facts.push((format!("sizeof((({c_type} *)0)->{field})"), size as i64));
                )*
            )*
            facts
        }
    };
}
