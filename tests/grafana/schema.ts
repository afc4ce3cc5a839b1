// Grafana's types as they are in JSON, where an enum is its string.
import type { Dataquery } from "@grafana/grafana-foundation-sdk/prometheus";
import type * as grafana from "@grafana/schema";

type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

// The schema leaves a panel's queries and drawing options open, for its plugins to describe.
type Panel = Omit<grafana.Panel, "type" | "targets" | "fieldConfig"> & {
  type: "stat" | "timeseries";
  targets: Omit<Dataquery, "_implementsDataqueryVariant">[];
  fieldConfig: Omit<grafana.FieldConfigSource, "defaults"> & {
    defaults: Omit<grafana.FieldConfig, "custom"> & { custom?: grafana.GraphFieldConfig };
  };
};

export type Dashboard = Json<Omit<grafana.Dashboard, "panels"> & { panels: Panel[] }>;
