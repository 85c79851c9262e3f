//! How a quantized tensor is cut into tiles.

use super::Layout;
use crate::kernel::{Call, GroupsRecord, Tiling};
use crate::{Groups, Result};

impl Tiling {
    /// The tiles of a quantized tensor. `groups` is its routing, which exactly the routed layouts have.
    pub fn of_layout<'a>(call: &mut Call<'a>, layout: &Layout, groups: Option<&'a Groups>) -> Result<Self> {
        layout.check_routing("groups", groups.map(Groups::count))?;
        let (rows, count) = (layout.shape().rows, layout.group_count());
        let equal = GroupsRecord { count: count as u32, rows: rows as u32, ..GroupsRecord::default() };
        Ok(Self {
            groups: groups.map_or(Ok(equal), |groups| call.groups(groups, rows))?,
            group_rows: rows.checked_div(count).unwrap_or(0) as u32,
            ..Self::whole(layout.padded_rows(), layout.shape().cols)
        })
    }
}
