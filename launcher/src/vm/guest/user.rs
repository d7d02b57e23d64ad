//! Finds the IDs and the home folder of `USER[:GROUP]` in the guest's own files, by Docker's rules.

use std::fs;

use snapblk_cache::{Code, Result};

/// Docker refuses a higher ID.
const MAX_ID: u32 = i32::MAX.cast_unsigned();

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub id: u32,
    pub group: u32,
    /// All of its groups, the primary one first.
    pub groups: Vec<u32>,
    pub home: String,
}

/// An empty `spec` means root.
pub fn find(spec: &str) -> Result<User> {
    resolve(spec, &read_table("/etc/passwd"), &read_table("/etc/group"))
}

/// An image need not have these files.
fn read_table(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn resolve(spec: &str, passwd: &str, group_file: &str) -> Result<User> {
    let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
    let user = if user.is_empty() { "0" } else { user };

    let account = rows(passwd).find(|row| row.is_named(user));
    let id = match &account {
        Some(account) => account.id,
        None => number(user).ok_or_else(|| unknown("user", user, "/etc/passwd"))?,
    };
    let home = match &account {
        Some(account) if !account.field(5).is_empty() => account.field(5),
        _ if id == 0 => "/root",
        _ => "/",
    };

    let mut groups = Vec::new();
    if !group.is_empty() {
        // A group that is named is the only one.
        let row = rows(group_file).find(|row| row.is_named(group));
        let id = row.map(|row| row.id).or(number(group));
        groups.push(id.ok_or_else(|| unknown("group", group, "/etc/group"))?);
    } else if let Some(account) = &account {
        groups.push(number(account.field(3)).unwrap_or(0));
        for row in rows(group_file) {
            let is_member = row.field(3).split(',').any(|name| name == account.field(0));
            if is_member && !groups.contains(&row.id) {
                groups.push(row.id);
            }
        }
    } else {
        groups.push(0);
    }
    Ok(User {
        id,
        group: groups[0],
        groups,
        home: home.into(),
    })
}

/// A line of either file. Both begin with a name, a password and an ID.
struct Row<'a> {
    fields: Vec<&'a str>,
    id: u32,
}

impl<'a> Row<'a> {
    fn field(&self, index: usize) -> &'a str {
        self.fields.get(index).copied().unwrap_or_default()
    }

    /// A number is always an ID, and never a name.
    fn is_named(&self, name_or_id: &str) -> bool {
        match number(name_or_id) {
            Some(id) => self.id == id,
            None => self.field(0) == name_or_id,
        }
    }
}

fn rows(table: &str) -> impl Iterator<Item = Row<'_>> {
    let lines = table.lines().map(str::trim);
    lines
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| {
            let fields: Vec<&str> = line.split(':').collect();
            let id = number(fields.get(2)?)?;
            Some(Row { fields, id })
        })
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id <= MAX_ID)
}

fn unknown(kind: &str, name: &str, file: &str) -> snapblk_cache::Error {
    Code::Usage.error(format!(
        "{file} has no {kind} {name}; give --user a name that it has, or an ID up to {MAX_ID}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_are_found_as_docker_finds_them() {
        let passwd = "broken\nroot:x:0:0::/admin:/bin/sh\napp:x:1000:100::/home/app:\n7:x:8:8:::";
        let group = "#old:x:9:app\nusers:x:100:app\nstaff:x:50:other,app\nwheel:x:10:root";
        for (spec, id, groups, home) in [
            ("", 0, &[0, 10][..], "/admin"),
            ("app", 1000, &[100, 50], "/home/app"),
            ("1000", 1000, &[100, 50], "/home/app"),
            ("app:wheel", 1000, &[10], "/home/app"),
            (":77", 0, &[77], "/admin"),
            ("7", 7, &[0], "/"),
        ] {
            let user = resolve(spec, passwd, group).unwrap();
            assert_eq!((user.id, &*user.groups, &*user.home), (id, groups, home));
        }
        for bad in ["nobody", "app:none", "4294967295", "-1"] {
            assert!(resolve(bad, passwd, group).is_err(), "{bad}");
        }
        assert_eq!(resolve("", "", "").unwrap().home, "/root");
    }
}
