//! Makes a doctest of each Rust snippet in the manual, and checks that no page is left out.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*

        #[cfg(test)]
        const COMPILED: &[&str] = &[$($path),*];
    };
}

pages! {
    readme: "README.md",
    blocking: "docs/blocking.md",
    checkpoints: "docs/checkpoints.md",
    contributing: "docs/contributing.md",
    cuda_rt: "docs/cuda-rt.md",
    graphs: "docs/graphs.md",
    guide: "docs/guide.md",
    loading: "docs/loading.md",
    mappings: "docs/mappings.md",
    migrating: "docs/migrating.md",
    products: "docs/products.md",
    sharing: "docs/sharing.md",
    testing: "docs/testing.md",
    transfers: "docs/transfers.md",
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use anyhow::Result;

    /// The path from the workspace's root, and the text, of the README and then of each other page.
    fn pages() -> Result<Vec<(String, String)>> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut paths = vec!["README.md".to_owned()];
        for entry in fs::read_dir(root.join("docs"))? {
            paths.push(format!("docs/{}", entry?.file_name().display()));
        }
        paths.retain(|path| path.ends_with(".md"));
        paths
            .into_iter()
            .map(|path| Ok((path.clone(), fs::read_to_string(root.join(path))?)))
            .collect()
    }

    #[test]
    fn every_rust_snippet_is_compiled() -> Result<()> {
        for (path, text) in pages()? {
            let fences = text
                .lines()
                .filter_map(|line| line.trim_start().strip_prefix("```"));
            // To rustdoc, a block with no language is Rust.
            for tag in fences
                .step_by(2)
                .filter(|tag| tag.is_empty() || tag.starts_with("rust"))
            {
                assert!(
                    super::COMPILED.contains(&&*path),
                    "{path} has Rust in it: list it in {}",
                    file!()
                );
                assert!(
                    !tag.contains("ignore"),
                    "{path} has a snippet that is not compiled"
                );
            }
        }
        Ok(())
    }

    /// The anchor that GitHub gives to a heading.
    fn anchor(heading: &str) -> String {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words
            .replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "")
            .replace(' ', "-")
    }

    #[test]
    fn every_link_leads_to_a_file_and_a_heading() -> Result<()> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let changelog = (
            "CHANGELOG.md".to_owned(),
            fs::read_to_string(root.join("CHANGELOG.md"))?,
        );
        for (path, text) in pages()?.into_iter().chain([changelog]) {
            for (link, _) in text.split("](").skip(1).filter_map(|it| it.split_once(')')) {
                let (file, heading) = link.split_once('#').unwrap_or((link, ""));
                let page = root.join(&path);
                let target = if file.is_empty() {
                    page
                } else {
                    page.with_file_name(file)
                };
                assert!(target.exists(), "{path} links to {link}");
                if !heading.is_empty() {
                    let text = fs::read_to_string(target)?;
                    let mut headings = text.lines().filter(|it| it.starts_with('#'));
                    assert!(
                        headings.any(|it| anchor(it) == heading),
                        "{path} links to {link}"
                    );
                }
            }
        }
        Ok(())
    }

    #[test]
    fn the_readme_links_to_every_page() -> Result<()> {
        let pages = pages()?;
        for (path, _) in &pages[1..] {
            assert!(
                pages[0].1.contains(&format!("]({path})")),
                "README.md has no link to {path}"
            );
        }
        Ok(())
    }
}
