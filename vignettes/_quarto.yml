project:
  type: website
  render: ["*.qmd"]

website:
  title: cfstat
  sidebar:
    style: docked
    contents:
      - 1-first-audit.qmd
      - 2-formulas.qmd
      - 3-wage-study.qmd
      - 4-other-policies.qmd
      - 5-flexible-models.qmd
      - 6-sample-size.qmd
      - 7-mortgages.qmd
      - 8-accepted-paths.qmd
  page-navigation: true

format:
  html:
    theme: cosmo
    css: style.css
    toc: false
    code-overflow: wrap
    grid:
      sidebar-width: 220px
      body-width: 1050px
      margin-width: 0px
