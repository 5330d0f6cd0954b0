pub(crate) struct Inventory;
